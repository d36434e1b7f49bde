"""The HTTP API and the console, on Starlette and uvicorn."""
