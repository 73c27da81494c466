"""An example plug-in for vestige. Install it with `pip install ./examples/plugin`."""
