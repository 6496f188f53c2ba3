from gon.cli import main

main()
