"""Files at fsspec URLs. Nothing here imports fsspec before a URL is used."""
