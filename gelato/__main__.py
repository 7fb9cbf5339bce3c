from gelato.cli import main

main()
