from tilecli.cli.main import console

console()
