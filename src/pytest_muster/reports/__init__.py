"""How a run is shown: on the terminal, in JUnit files, as a page and as a trace."""
