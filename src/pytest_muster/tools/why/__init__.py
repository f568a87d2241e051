"""`muster why`: runs a test alone and after others, until its failure is explained."""
