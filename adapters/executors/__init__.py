"""The built-in executor kinds. Each may import `runtime`, and no actor or other adapter."""
