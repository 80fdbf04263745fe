"""`streamnb init`: infers a configuration from samples of a file and a topic."""
