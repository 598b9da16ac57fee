"""Times: finding the time columns, parsing them, time zones, and aligning several series."""
