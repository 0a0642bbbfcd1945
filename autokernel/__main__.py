from autokernel.cli.main import main

main()
