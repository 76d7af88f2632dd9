"""What `verify` asks of an engine. `plan.py` joins the requests that the other files make."""
