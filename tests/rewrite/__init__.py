"""The pass of `auto_order`."""
