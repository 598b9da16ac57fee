"""The update, in its plain, fused and graphed forms, and the loop that calls it."""
