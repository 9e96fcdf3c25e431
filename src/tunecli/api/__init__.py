"""Where the parts are put together. `entry` has the way in for each command."""
