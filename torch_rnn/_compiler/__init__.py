"""From a user's cell to a step that the engines run. docs/architecture.md lists the passes."""
