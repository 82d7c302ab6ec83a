"""The passes before lowering."""
