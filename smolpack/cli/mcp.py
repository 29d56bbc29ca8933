import click


@click.command()
def mcp() -> None:
    raise NotImplementedError
