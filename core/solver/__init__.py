"""What a law is, and how one of any form is fitted and resampled."""
