"""`smolpack.Machine`, and all that makes or changes one."""
