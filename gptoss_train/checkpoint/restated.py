"""Starting weights under the `model.*` settings that the user stated. Each is applied or refused."""
