"""Where a rank's time goes: always in outline, and in detail for a profile."""
