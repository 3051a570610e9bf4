"""Plain data: cases, results, and the files that users store. These models check structure only."""
