"""The built-in tracker kinds. Each may import `runtime`, `adapters.chat` and `adapters.forge`, and no other kind."""
