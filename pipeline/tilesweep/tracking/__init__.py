"""Result files, and their copies in MLflow."""
