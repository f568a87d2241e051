"""`muster run`: a CI job as a row of cases, each with a pytest run and a report of its own."""
