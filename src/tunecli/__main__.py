from tunecli.cli import program

program()
