from jetray.cli.main import main

main(prog_name="jetray")
