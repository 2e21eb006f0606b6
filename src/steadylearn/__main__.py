from steadylearn.cli import app

app(prog_name="steadylearn")
