"""What we ask of Dynamo about the frame that it captured."""
