"""The members of the stack, one per module. `settings.model.MEMBERS` lists them."""
