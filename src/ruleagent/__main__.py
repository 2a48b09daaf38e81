from ruleagent.cli.main import app

app(prog_name="ruleagent")
