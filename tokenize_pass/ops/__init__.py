"""The ops that users call: they check their arguments, describe the call and bind its primitive."""
