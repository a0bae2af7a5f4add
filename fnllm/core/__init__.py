"""The loop that joins the scheduler to the model, and how it is started."""
