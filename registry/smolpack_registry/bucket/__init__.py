"""Repositories in S3 buckets. This needs the `s3` extra. Start reading at `repository.py`."""
