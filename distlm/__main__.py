from distlm.cli import main

main()
