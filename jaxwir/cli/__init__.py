"""The command line's verbs. Each module adds its verbs' flags, and each verb imports what it needs."""

import argparse
from collections.abc import Callable

AddVerb = Callable[..., argparse.ArgumentParser]
"""`(action, summary, dotted="", epilog="")` gives the parser of the verb that the action is named after."""
