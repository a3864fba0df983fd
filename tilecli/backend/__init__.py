"""The contract between tilecli and its backend plugins, and how one of them is chosen."""
