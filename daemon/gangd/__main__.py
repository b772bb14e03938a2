from gangd.cli.main import main

main()
