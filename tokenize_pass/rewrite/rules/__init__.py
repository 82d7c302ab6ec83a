"""How the token gets through each primitive and construct. Each module has a table, `RULES`."""
