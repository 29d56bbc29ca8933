import click


@click.command()
def cp() -> None:
    raise NotImplementedError
