"""One HTML page about one run or several. It draws what it is given, and loads no model."""
