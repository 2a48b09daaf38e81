from ruleagent.cli.entry import main

main()
