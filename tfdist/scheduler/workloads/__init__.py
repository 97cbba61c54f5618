"""The jobs that the general cluster runs. `sources` leads from the flags to users' files or to generated jobs."""
