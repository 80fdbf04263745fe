"""Every limit. docs/guarantees.md describes the behaviour at each."""

MIB = 2**20

# An event that exceeds one of these is rejected.
MAX_EVENT_BYTES = 8 * MIB
MAX_EVENT_NESTING = 200
MAX_ORDER_LINES = 10_000
MAX_VALUE_CHARACTERS = 1_000

# Ingestion stops at one of these.
MAX_DECOMPRESSED_BATCH_BYTES = 256 * MIB
MAX_WORKBOOK_BYTES = 512 * MIB  # decompressed
MAX_DISTINCT_VALUES = 5_000_000
MAX_JOINT_CODES_PER_VALUE = 4  # of all joint factors together, as a multiple of the value limit
MAX_CATEGORIES = 100_000
MAX_CONSECUTIVE_REJECTIONS = 1_000

# A request or a configuration that exceeds one of these is rejected.
MAX_BODY_BYTES = 1 * MIB
MAX_HEADER_BYTES = 64 * 1_024
MAX_CONNECTIONS = 4_096
REQUEST_TIMEOUT_SECONDS = 10.0  # to send a request, from the connection or its first byte
MAX_BATCH_QUERIES = 1_000
MAX_BATCH_SCORES = 100_000
MAX_TOP = 10_000
MAX_CART_ITEMS = 1_000
MAX_AUDIENCE = 10_000_000
MIN_AUDIENCE_SECONDS, MAX_AUDIENCE_DAYS = 3_600, 730
MAX_FACTORS = 1_000
MAX_SHOWN_CATEGORIES = 1_000
MAX_PROMOTIONS = 200_000
MAX_EVALUATED_LINES = 50_000_000

# The sizes of a shard's bounded state.
DUPLICATE_WINDOW_EVENTS = 50_000
LEDGER_ORDERS = 2_000_000
SAMPLE_ORDERS = 8_192
SAMPLE_LINES = 65_536
CO_PURCHASE_CELLS = 2**20
CO_PURCHASE_PARTNERS = 24  # of each category in one order

DECISION_BUFFER_MIB = 64.0  # the default. Decisions that do not fit are dropped from the log.

CHUNK_RECORDS = 8_192
