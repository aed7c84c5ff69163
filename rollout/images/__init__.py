"""Images on their way from users' data and code to token ids. The model's side is `rollout.model.vision`."""
