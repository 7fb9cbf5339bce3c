from tiramisu.cli import main

main()
