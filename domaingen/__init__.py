"""The plumbing under the scripts. It never imports them: they hand it their networks, datasets and methods."""
