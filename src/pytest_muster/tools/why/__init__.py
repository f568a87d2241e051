"""`muster why`: runs a test in different company until its failure is explained."""
