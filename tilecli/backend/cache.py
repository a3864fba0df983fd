"""The old place of `tilecli.system.cache`, until the CUDA backend imports that."""

from tilecli.system.cache import cached as cached
