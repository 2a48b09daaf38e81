"""`report.html`: a run as one page, for a person who was not there."""
