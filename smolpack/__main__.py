from smolpack.cli.main import main

main()
