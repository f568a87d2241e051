"""`muster run`: a CI job as a list of cases, each with a pytest run and a report of its own."""
