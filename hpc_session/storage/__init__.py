"""What a session keeps on disk. Later releases must read each format."""
