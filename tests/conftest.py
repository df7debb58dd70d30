from bridge.hub.validate import Validator
from bridge.passes.runner import STANDING_OBSERVERS

STANDING_OBSERVERS.append(Validator)  # every conversion in a test validates the hub after each pass
