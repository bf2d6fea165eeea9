"""An HTTP front end to one pipeline. Only `options` can be imported without torch and the `serve` extra."""
